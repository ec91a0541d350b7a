mod depending;
mod following;
mod model;
mod resuming;

const ROOMY: usize = 1 << 20;
