"""`mpt bench`: mpt beside its peers, measured in turn in one run. Private, apart from the command."""
