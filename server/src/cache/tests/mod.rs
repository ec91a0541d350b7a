mod depending;
mod filtering;
mod following;
mod isolating;
mod merging;
mod model;
mod resuming;

const ROOMY: usize = 1 << 20;
