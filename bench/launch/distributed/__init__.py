"""Starting the processes of a run that is split among several."""
