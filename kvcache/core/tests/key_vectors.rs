//! The published key vectors. A Python test checks the same file with its own implementation.
#![cfg(test)]

use std::num::NonZeroUsize;

use kvcache_core::{Extra, ExtraTag, KeyChain};
use serde_json::Value;

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

#[test]
fn keys_match_the_vectors_however_the_tokens_arrive() {
    let vectors: Value =
        serde_json::from_str(include_str!("../../../proto/key-vectors.json")).unwrap();
    assert!(list(&vectors).count() > 5);
    for vector in list(&vectors) {
        let tokens: Vec<u32> =
            list(&vector["tokens"]).map(|t| t.as_u64().unwrap() as u32).collect();
        let extras = list(&vector["extras"]).map(|extra| Extra {
            block: extra["block"].as_u64().unwrap() as usize,
            tag: ExtraTag::from_name(extra["tag"].as_str().unwrap()).unwrap(),
            value: bytes(&extra["value"]),
        });
        let empty = KeyChain::new(
            bytes(&vector["namespace"]).try_into().unwrap(),
            NonZeroUsize::new(vector["block_tokens"].as_u64().unwrap() as usize).unwrap(),
            extras.collect(),
        );
        for piece in [1, 3, 1000] {
            let mut chain = empty.clone();
            tokens.chunks(piece).for_each(|tokens| chain.extend(tokens));
            let expected: Vec<u8> = list(&vector["keys"]).flat_map(bytes).collect();
            assert_eq!(chain.keys().as_flattened(), expected, "{}", vector["name"]);
        }
    }
}
