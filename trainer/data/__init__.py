"""A data set as training needs it: classes, decoded tiles, parts and splits."""
