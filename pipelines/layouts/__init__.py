"""The ways in which a split can lie on disk. Each lists its images and labels as a DatasetIndex."""
