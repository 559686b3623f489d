"""Write, restore, package and compare plans."""
