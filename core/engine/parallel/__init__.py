"""Workers, in this process, in their own or on a Ray cluster, behind one interface."""
