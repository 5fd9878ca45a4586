//! The real `kvcache` binary, as its users and clients meet it.
#![cfg(test)]

mod bench;
mod client;
mod protocol;
mod run;
mod serve;
mod support;
