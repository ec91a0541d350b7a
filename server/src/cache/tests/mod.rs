mod depending;
mod following;
mod isolating;
mod model;
mod resuming;

const ROOMY: usize = 1 << 20;
