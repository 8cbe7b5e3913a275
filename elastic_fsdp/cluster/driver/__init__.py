"""The process that calls `fit`: it observes the cluster, asks the policy, acts, and commits."""
