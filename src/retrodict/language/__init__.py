"""Expressions: text -> tree -> array function. Nothing here runs text as code."""
