"""What every operator shares on every back end: arguments -> problem -> plan -> run."""
