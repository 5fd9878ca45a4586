//! Remembers the nodes of a Valkey cluster, so that it can be reached when the URL's node has died.

use parking_lot::Mutex;
use redis::{ConnectionAddr, ConnectionInfo, FromRedisValue, Value};

const NODES_MAX: usize = 16;

#[derive(Debug, Default)]
pub struct Nodes(Mutex<Vec<ConnectionAddr>>);

impl Nodes {
    /// The node that answered last comes first. The URL's node, `named`, is second, since its DNS
    /// name may by now lead to a new node.
    pub fn to_try(&self, named: &ConnectionInfo) -> Vec<ConnectionInfo> {
        let mut addresses = self.0.lock().clone();
        if addresses.first() != Some(named.addr()) {
            addresses.retain(|address| address != named.addr());
            addresses.insert(addresses.len().min(1), named.addr().clone());
        }
        addresses.into_iter().map(|address| named.clone().set_addr(address)).collect()
    }

    /// `slots` is the reply of the node at `answered` to `CLUSTER SLOTS`.
    pub fn learn(&self, answered: &ConnectionAddr, slots: Vec<Vec<Value>>) {
        let mut addresses = vec![answered.clone()];
        // Each range has its first and last slot, and then its primary and replicas.
        for node in slots.into_iter().flat_map(|range| range.into_iter().skip(2)) {
            let new = address(answered, node).filter(|own| !addresses.contains(own));
            addresses.extend(new);
        }
        addresses.truncate(NODES_MAX);
        *self.0.lock() = addresses;
    }
}

/// A node's address has the TLS settings of `answered`, and also its host if the node gives none.
fn address(answered: &ConnectionAddr, node: Value) -> Option<ConnectionAddr> {
    let mut fields = Vec::<Value>::from_redis_value(node).ok()?.into_iter();
    let new_host = Option::<String>::from_redis_value(fields.next()?).ok()?;
    let mut address = answered.clone();
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
        &mut address
    else {
        return None;
    };
    *port = u16::from_redis_value(fields.next()?).ok()?;
    if let Some(new_host) = new_host.filter(|own| !own.is_empty()) {
        *host = new_host;
    }
    Some(address)
}
