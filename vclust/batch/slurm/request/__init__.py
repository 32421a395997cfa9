"""Asking Slurm for a job: its options, and salloc and sbatch."""
