"""What people decided about images from the line, and the training table made of it."""
