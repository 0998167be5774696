"""What any of our processes needs of its host: sizes, files, memory, addresses, signals and logs."""
