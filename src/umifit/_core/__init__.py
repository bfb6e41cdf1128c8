"""Code that several analyses share. Each subpackage imports only from those below it in the import contract."""
