//! End-to-end tests, in one binary so that they can share a cluster.

mod admin;
mod authorization;
mod command_line;
mod compatibility;
mod conformance;
mod examples;
mod faults;
mod informers;
mod kinds;
mod layers;
mod limits;
mod manual;
mod narrowing;
mod reads;
mod registrar;
mod robustness;
mod sdk;
mod sdk_registrar;
mod sdk_tracker;
mod selectors;
mod serving;
mod streams;
mod support;
mod tls;
mod track;
mod watch;
