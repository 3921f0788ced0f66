"""`mpt bench`: mpt beside the stock recipe, measured in turn in one run. Private, apart from the command."""
