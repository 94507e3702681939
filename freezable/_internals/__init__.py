"""What torch offers only under private names, apart from the dicts that `_tree` walks.

Optional parts of torch are known by name or looked up in `sys.modules`: importing them takes
seconds, and an instance of a class cannot exist before its module has been imported.
"""
