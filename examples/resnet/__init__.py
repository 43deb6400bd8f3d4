"""Data-parallel fine-tuning of ResNet on a folder of images."""
