"""Every use of torch's private names, apart from the dicts of a module that `_model._tree` reads.

Optional parts of torch are recognised by name or looked up in `sys.modules`. Importing them would
take seconds, and no instance of a class can exist before its module has been imported.
"""
