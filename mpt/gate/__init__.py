"""`mpt gate`: compares two benchmark or audit files, and fails on a regression."""
