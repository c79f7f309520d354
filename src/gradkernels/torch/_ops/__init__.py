"""All that PyTorch means by each of the library's operators.

An operator's module has the public functions, PyTorch's own equivalent, the result's type and
strides, and the ways in which programs spell the operator. Importing it enters those in
`spellings`, where `enable`, `fuse` and the compile back end find them.
"""
