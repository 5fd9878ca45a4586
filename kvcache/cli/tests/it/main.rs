//! The real `kvcache` binary, as its users and clients meet it.
#![cfg(test)]

mod bench;
mod client;
mod doctor;
mod fake_gpu;
mod gpu_client;
mod gpu_engine;
mod protocol;
mod run;
mod serve;
mod support;
