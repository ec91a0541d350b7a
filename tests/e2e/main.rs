//! End-to-end tests, in one binary so that they can share a cluster.

mod command_line;
mod faults;
mod informers;
mod kinds;
mod reads;
mod robustness;
mod sdk;
mod selectors;
mod serving;
mod support;
mod watch;
