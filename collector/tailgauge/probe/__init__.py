"""The load generator behind `certify`: it sends requests and times their replies, and judges nothing."""
