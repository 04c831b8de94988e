import json

from benchmarks import boxes


def test_each_count_gets_its_ratio(tmp_path, capsys):
    boxes.main(["--boxes", "1", "30", "--rounds", "1", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["boxes"] for result in results] == [1, 30]
    for result, line in zip(results, capsys.readouterr().out.splitlines()[2:], strict=True):
        assert f" {result['gpuaug'] / result['torchvision']:,.2f} |" in line
