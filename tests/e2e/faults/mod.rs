//! One test per fault that the promises must survive.
