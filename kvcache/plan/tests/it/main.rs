//! Tests the planner on inputs whose answers are known.
#![cfg(test)]

mod calibration;
mod memory;
mod models;
mod simulation;
mod support;
mod traces;
