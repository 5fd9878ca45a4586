//! Valkey and Redis, as one server or as a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    RedisResult, Value, cmd,
};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::address::{Address, PASSWORD_VARIABLE};
use super::nodes::Nodes;

const KEYS_IN_A_SCAN: usize = 1000;
/// How long a node of a cluster has to answer before the next is asked too.
const NODE_HEAD_START: Duration = Duration::from_millis(100);

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub struct Valkey {
    server: ConnectionInfo,
    nodes: Arc<Nodes>,
    may_touch: AtomicBool,
    /// Each is opened when first used. A call shares the one that has the fewest others.
    links: Mutex<Vec<Arc<OnceCell<Connection>>>>,
}

/// Unless its call went well, a connection is not used again: it may never answer.
struct Lent<'a> {
    from: &'a Valkey,
    link: Arc<OnceCell<Connection>>,
    went_well: bool,
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        if !self.went_well {
            let mut links = self.from.links.lock();
            links
                .iter_mut()
                .filter(|own| Arc::ptr_eq(own, &self.link))
                .for_each(|own| *own = Arc::default());
        }
    }
}

impl Valkey {
    pub fn new(address: &Address, nodes: Arc<Nodes>, connections: usize) -> RedisResult<Self> {
        let mut server = address.0.as_str().into_connection_info()?;
        if let (None, Ok(password)) = (address.0.password(), std::env::var(PASSWORD_VARIABLE))
            && !password.trim().is_empty()
        {
            let settings = server.redis_settings().clone().set_password(password.trim());
            server = server.set_redis_settings(settings);
        }
        let tcp = server.tcp_settings().clone().set_nodelay(true);
        let links = Mutex::new((0..connections).map(|_| Arc::default()).collect());
        Ok(Self { server: server.set_tcp_settings(tcp), nodes, may_touch: true.into(), links })
    }

    pub async fn get(&self, name: &str) -> RedisResult<Option<Vec<u8>>> {
        let value = self.with(async |link| link.query(cmd("GET").arg(name)).await).await?;
        Ok(if let Value::BulkString(bytes) = value { Some(bytes) } else { None })
    }

    pub async fn put(&self, name: &str, value: &[u8]) -> RedisResult<()> {
        self.with(async |link| link.query(cmd("SET").arg(name).arg(value)).await).await
    }

    pub async fn exist(&self, names: &[String]) -> RedisResult<Vec<bool>> {
        self.with(async |link| link.for_each("EXISTS", names).await).await
    }

    /// Like [`Self::exist`], and counts as a use of each. A user who may not do that only asks.
    pub async fn touch(&self, names: &[String]) -> RedisResult<Vec<bool>> {
        if self.may_touch.load(Ordering::Relaxed) {
            match self.with(async |link| link.for_each("TOUCH", names).await).await {
                Err(error)
                    if ["NOPERM", "NoPerm", "unknown command"]
                        .iter()
                        .any(|s| error.to_string().contains(s)) =>
                {
                    self.may_touch.store(false, Ordering::Relaxed);
                    tracing::warn!(
                        "the remote store does not allow TOUCH, so it may evict blocks that are \
                         in use here, which are then sent again"
                    );
                }
                result => return result,
            }
        }
        self.exist(names).await
    }

    pub async fn remove(&self, name: &str) -> RedisResult<()> {
        self.with(async |link| link.query(cmd("UNLINK").arg(name)).await).await
    }

    /// `prefix` has no character that a pattern would take for its own.
    pub async fn remove_all(&self, prefix: &str) -> RedisResult<u64> {
        let mut link = self.connect().await?;
        let mut removed = 0;
        for slot in link.one_slot_of_each_range().await? {
            let mut cursor = Some(0);
            while let Some(from) = cursor {
                let mut scan = cmd("SCAN");
                scan.arg(from)
                    .arg("MATCH")
                    .arg(format!("{prefix}*"))
                    .arg("COUNT")
                    .arg(KEYS_IN_A_SCAN);
                let (next, names): (u64, Vec<String>) = link.query_owner(slot, scan).await?;
                removed +=
                    link.for_each("UNLINK", &names).await?.into_iter().map(u64::from).sum::<u64>();
                cursor = Some(next).filter(|&next| next != 0);
            }
        }
        Ok(removed)
    }

    async fn with<T>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        let link = self.links.lock().iter().min_by_key(|link| Arc::strong_count(link)).cloned();
        let mut lent = Lent { from: self, link: link.unwrap_or_default(), went_well: false };
        let mut link = lent.link.get_or_try_init(|| self.connect()).await?.clone();
        let result = work(&mut link).await;
        lent.went_well = result.is_ok();
        if result.as_ref().is_err_and(|error| error.is_io_error()) {
            // The others have lost the same server.
            self.links.lock().fill_with(Arc::default);
        }
        result
    }

    /// The caller sets every deadline, and makes the retries.
    async fn connect(&self) -> RedisResult<Connection> {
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
        // Only a cluster answers this, and some managed servers bar INFO.
        match cmd("CLUSTER").arg("SLOTS").query_async(&mut single).await {
            Err(error) if error.is_io_error() || node.addr() != self.server.addr() => Err(error),
            Err(_) => Ok(Connection::Single(single)),
            Ok(slots) => {
                let cluster = ClusterClient::builder([node.clone()]).retries(2).max_retry_wait(50);
                let cluster = cluster.min_retry_wait(10).tcp_settings(node.tcp_settings().clone());
                let link = cluster.build()?.get_async_connection().await?;
                self.nodes.learn(node.addr(), slots);
                Ok(Connection::Cluster(link))
            }
        }
    }
}

impl Connection {
    async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(link) => command.query_async(link).await,
            Self::Cluster(link) => command.query_async(link).await,
        }
    }

    /// All are sent before any answer is awaited.
    async fn for_each(&mut self, verb: &str, names: &[String]) -> RedisResult<Vec<bool>> {
        if let (Self::Single(link), false) = (&mut *self, names.is_empty()) {
            let mut pipeline = redis::pipe();
            names.iter().for_each(|name| _ = pipeline.cmd(verb).arg(name));
            return pipeline.query_async(link).await;
        }
        let ask = |name: &String| {
            let (mut link, mut command) = (self.clone(), cmd(verb));
            command.arg(name);
            async move { link.query::<bool>(&command).await }
        };
        try_join_all(names.iter().map(ask).collect::<Vec<_>>()).await
    }

    async fn one_slot_of_each_range(&mut self) -> RedisResult<Vec<u16>> {
        if matches!(self, Self::Single(_)) {
            return Ok(vec![0]);
        }
        let ranges: Vec<Vec<Value>> = self.query(cmd("CLUSTER").arg("SLOTS")).await?;
        let first = |range: Vec<Value>| u16::from_redis_value(range.into_iter().next()?).ok();
        Ok(ranges.into_iter().filter_map(first).collect())
    }

    async fn query_owner<T: FromRedisValue>(&mut self, slot: u16, command: Cmd) -> RedisResult<T> {
        let Self::Cluster(link) = self else { return self.query(&command).await };
        let owner = SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master));
        let value = link.route_command(command, RoutingInfo::SingleNode(owner)).await?;
        Ok(T::from_redis_value(value.extract_error()?)?)
    }
}
