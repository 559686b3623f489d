"""What every target uses to write TIR and to build it."""
