"""The formats in which a split can be stored. Each lists its images and labels as a DatasetIndex."""
