//! Connections to a Valkey server or cluster. Each is opened on first use, and replaced on failure.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    RedisResult, Value, cmd,
};
use tokio::sync::OnceCell;

use super::nodes::Nodes;
use crate::remote::{Address, PASSWORD_VARIABLE};

/// How long a node of a cluster has to answer before the next is asked too.
const NODE_HEAD_START: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub struct ConnectionPool {
    server: ConnectionInfo,
    nodes: Arc<Nodes>,
    /// A call uses the connection that has the fewest other calls.
    connections: Mutex<Vec<Arc<OnceCell<Connection>>>>,
}

/// Discards a connection whose call failed or was cancelled, since it may never answer again.
struct InUse<'a> {
    pool: &'a ConnectionPool,
    connection: Arc<OnceCell<Connection>>,
    succeeded: bool,
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        if !self.succeeded {
            let mut connections = self.pool.connections.lock();
            connections
                .iter_mut()
                .filter(|own| Arc::ptr_eq(own, &self.connection))
                .for_each(|own| *own = Arc::default());
        }
    }
}

impl ConnectionPool {
    pub fn new(address: &Address, nodes: Arc<Nodes>, connections: usize) -> RedisResult<Self> {
        let mut server = address.0.as_str().into_connection_info()?;
        if let (None, Ok(password)) = (address.0.password(), std::env::var(PASSWORD_VARIABLE))
            && !password.trim().is_empty()
        {
            let settings = server.redis_settings().clone().set_password(password.trim());
            server = server.set_redis_settings(settings);
        }
        let tcp = server.tcp_settings().clone().set_nodelay(true);
        let connections = Mutex::new((0..connections).map(|_| Arc::default()).collect());
        Ok(Self { server: server.set_tcp_settings(tcp), nodes, connections })
    }

    pub async fn with<T>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        let connection = self
            .connections
            .lock()
            .iter()
            .min_by_key(|connection| Arc::strong_count(connection))
            .cloned();
        let mut in_use =
            InUse { pool: self, connection: connection.unwrap_or_default(), succeeded: false };
        let mut connection = in_use.connection.get_or_try_init(|| self.connect()).await?.clone();
        let result = work(&mut connection).await;
        in_use.succeeded = result.is_ok();
        if result.as_ref().is_err_and(|error| error.is_io_error()) {
            // The other connections lead to the same server, so they are broken too.
            self.connections.lock().fill_with(Arc::default);
        }
        result
    }

    /// Tries each known node in turn. Deadlines and retries are left to the caller.
    pub async fn connect(&self) -> RedisResult<Connection> {
        let attempts = (0..).zip(self.nodes.to_try(&self.server)).map(|(turn, node)| {
            Box::pin(async move {
                tokio::time::sleep(turn * NODE_HEAD_START).await;
                self.connect_through(node).await
            })
        });
        Ok(select_ok(attempts.collect::<Vec<_>>()).await?.0)
    }

    async fn connect_through(&self, node: ConnectionInfo) -> RedisResult<Connection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = Client::open(node.clone())?;
        let mut single = client.get_multiplexed_async_connection_with_config(&config).await?;
        // Only a cluster answers this. INFO would tell too, but some managed servers forbid it.
        match cmd("CLUSTER").arg("SLOTS").query_async(&mut single).await {
            Err(error) if error.is_io_error() || node.addr() != self.server.addr() => Err(error),
            Err(_) => Ok(Connection::Single(single)),
            Ok(slots) => {
                let cluster = ClusterClient::builder([node.clone()]).retries(2).max_retry_wait(50);
                let cluster = cluster.min_retry_wait(10).tcp_settings(node.tcp_settings().clone());
                let connection = cluster.build()?.get_async_connection().await?;
                self.nodes.learn(node.addr(), slots);
                Ok(Connection::Cluster(connection))
            }
        }
    }
}

impl Connection {
    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }

    /// Runs the command for each name, and sends all of them before it waits for an answer.
    pub async fn for_each(&mut self, verb: &str, names: &[String]) -> RedisResult<Vec<bool>> {
        if let (Self::Single(connection), false) = (&mut *self, names.is_empty()) {
            let mut pipeline = redis::pipe();
            names.iter().for_each(|name| _ = pipeline.cmd(verb).arg(name));
            return pipeline.query_async(connection).await;
        }
        let ask = |name: &String| {
            let (mut connection, mut command) = (self.clone(), cmd(verb));
            command.arg(name);
            async move { connection.query::<bool>(&command).await }
        };
        try_join_all(names.iter().map(ask).collect::<Vec<_>>()).await
    }

    pub async fn one_slot_of_each_range(&mut self) -> RedisResult<Vec<u16>> {
        if matches!(self, Self::Single(_)) {
            return Ok(vec![0]);
        }
        let ranges: Vec<Vec<Value>> = self.query(cmd("CLUSTER").arg("SLOTS")).await?;
        let first = |range: Vec<Value>| u16::from_redis_value(range.into_iter().next()?).ok();
        Ok(ranges.into_iter().filter_map(first).collect())
    }

    pub async fn query_owner<T: FromRedisValue>(
        &mut self,
        slot: u16,
        command: Cmd,
    ) -> RedisResult<T> {
        let Self::Cluster(connection) = self else { return self.query(&command).await };
        let owner = SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master));
        let value = connection.route_command(command, RoutingInfo::SingleNode(owner)).await?;
        Ok(T::from_redis_value(value.extract_error()?)?)
    }
}
