"""WebDataset's tars: their index, the dataset that reads them, and packing."""
