"""Image ops. Images are [height, width, channels], most often with a batch axis in front."""
