"""Computes the value of each measure, in one module for each data source.

To add a measure, add its name to the matching tuple in `tokenbook_schemas.rules`, and define it in the module here.
"""
