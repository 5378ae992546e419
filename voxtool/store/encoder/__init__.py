"""Writes the small part of the HDF5 file format that results need, without libhdf5.

libhdf5 runs one call at a time per process, spends longer on a network's metadata than the disk spends
on its data, and can crash or stay silent when the disk fills. Here a file is plain appends, and its bytes
do not depend on a library's version.

A file is the superblock, then every dataset's data, then the metadata. Only structures that HDF5 1.8 reads
are used, and none of them has a checksum: superblock 0, version-1 object headers, link messages, one
global heap and version-1 B-trees. Names of structures are those of the HDF5 File Format Specification.
"""
