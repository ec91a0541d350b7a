//! Random writes and faults, with recorded histories checked against each promise.
