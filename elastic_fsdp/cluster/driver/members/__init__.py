"""What the job has of the cluster: slots, workers, and the generation that is formed from them."""
