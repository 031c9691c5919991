"""What happens to training images after either loader, on its device. All of it follows the sample plan."""
