"""The methods to compare with, a file each."""
