"""From named arrays to points, voxels or a volume, by one set of rules for every format."""
