"""Workers, in this process or in their own, behind one interface."""
