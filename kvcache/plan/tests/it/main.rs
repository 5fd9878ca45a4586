//! The planner's parts, on inputs whose answers are known.
#![cfg(test)]

mod calibration;
mod memory;
mod models;
mod simulation;
mod support;
mod traces;
