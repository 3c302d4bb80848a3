//! Redis Cluster: a queue for each primary, and the map from slots to them.
//!
//! The `redis` crate's cluster client sends a command again after a lost reply, which would charge
//! twice. This one sends again only after a redirect.

use std::{
    collections::HashMap,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, select_ok};
use redis::{RedisError, Value};
use tidegate_core::{Readings, StoreError, StoreErrorKind};
use tidegate_lua::{Job, Prefix, hash_tag};
use tidegate_store::{
    Call, Item,
    batch::{Batcher, in_time},
    run_split,
};

use crate::{
    check::Findings,
    dial::Endpoint,
    error::{self, Failure, config, describe},
    link::Link,
    node::{Node, Route},
    target::Address,
};

const SLOTS: usize = 16_384;
/// A slot that is moving is asked again after this long, until the call's deadline.
const MIGRATION_PAUSE: Duration = Duration::from_millis(2);
const MOST_REDIRECTS: usize = 100;
const REPAIR_PAUSE: Duration = Duration::from_millis(250);

struct Member {
    address: Address,
    queue: Batcher<Node>,
}

pub(crate) struct Cluster {
    /// The credentials and TLS settings for every node.
    template: Endpoint,
    seeds: Vec<Address>,
    findings: Arc<Findings>,
    map: RwLock<Map>,
    is_repairing: AtomicBool,
    /// Lets one call fetch a missing map for all.
    first_refresh: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Map {
    members: HashMap<Address, Arc<Member>>,
    /// Empty until the first answer to `CLUSTER SLOTS`.
    owners: Vec<Option<Arc<Member>>>,
}

fn slot_of(item: &Item) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(&hash_tag(&item.key)) % SLOTS as u16
}

fn unavailable(message: impl std::fmt::Display) -> StoreError {
    error::unavailable(format!("Redis Cluster: {message}"))
}

fn no_slots(error: RedisError) -> StoreError {
    if !matches!(error.code(), Some("ERR" | "NOPERM")) {
        return describe(error);
    }
    let remedy = "use a redis:// URL for a single endpoint, or let the user run CLUSTER SLOTS";
    config(format!("Redis Cluster: {error}; {remedy}")).caused_by(error)
}

impl Member {
    fn link(&self) -> &Link {
        &self.queue.transport().link
    }

    /// A node that this one names. No host means its own.
    fn neighbour(&self, host: &str, port: u16) -> Address {
        let host = if matches!(host, "" | "?") { &self.address.0 } else { host };
        (host.trim_matches(['[', ']']).to_owned(), port)
    }

    /// The first slot, last slot and primary of each range.
    async fn slot_ranges(
        &self,
        deadline: Duration,
    ) -> Result<Vec<(usize, usize, Address)>, StoreError> {
        let (session, mut command) = (self.link().session("", deadline).await?, redis::pipe());
        let asking = self.link().send(&session, command.cmd("CLUSTER").arg("SLOTS"), deadline);
        // A late map is not worth the wait, which would hold up the next attempt.
        let mut replies = in_time(deadline.saturating_mul(2), asking).await?;
        let reply = replies.pop().unwrap_or(Value::Nil).extract_error().map_err(no_slots)?;
        let read = |range: &Value| {
            let [Value::Int(first), Value::Int(last), Value::Array(node), ..] =
                range.as_sequence()?
            else {
                return None;
            };
            let host: Option<String> = redis::from_redis_value_ref(node.first()?).ok()?;
            let port = redis::from_redis_value_ref(node.get(1)?).ok()?;
            Some((*first as usize, *last as usize, self.neighbour(&host.unwrap_or_default(), port)))
        };
        let ranges: Vec<_> =
            reply.as_sequence().unwrap_or_default().iter().filter_map(read).collect();
        if ranges.is_empty() { Err(unavailable("no slot is served")) } else { Ok(ranges) }
    }
}

impl Cluster {
    pub(crate) fn new(
        template: Endpoint,
        seeds: Vec<Address>,
        findings: Arc<Findings>,
    ) -> Arc<Self> {
        Arc::new(Self {
            template,
            seeds,
            findings,
            map: RwLock::default(),
            is_repairing: false.into(),
            first_refresh: Default::default(),
        })
    }

    /// Runs a call with several clients' items, which may live in different slots.
    pub(crate) async fn run_mixed(
        self: &Arc<Self>,
        prefix: &Prefix,
        call: &Call,
    ) -> Result<Readings, StoreError> {
        let run_part =
            |part: Call| async move { in_time(part.deadline, self.run(prefix, &part)).await };
        run_split(call, slot_of, run_part).await
    }

    /// Runs a call whose items all live in one slot.
    pub(crate) async fn run(
        self: &Arc<Self>,
        prefix: &Prefix,
        part: &Call,
    ) -> Result<Readings, StoreError> {
        let slot = part.items.first().map_or(0, slot_of);
        let mut route = Route { place: Some(slot.into()), is_asking: false };
        let mut member = self.owner(slot, part.deadline).await?;
        for _ in 0..MOST_REDIRECTS {
            if let Some(fault) = member.link().fault() {
                self.repair(part.deadline);
                return Err(self.unreachable(&member, &fault.unsent()));
            }
            let failure = match member.queue.run(part, (route, Job::new(prefix, part)?)).await {
                Ok(readings) => return Ok(readings),
                Err(failure) => failure,
            };
            route.is_asking = matches!(failure, Failure::Ask(_));
            member = match failure {
                Failure::Ask(node) => self.redirected(&member, &node)?,
                Failure::Moved(node) => {
                    let owner = self.redirected(&member, &node)?;
                    self.map_mut().owners[usize::from(slot)] = Some(owner.clone());
                    self.repair(part.deadline);
                    owner
                }
                Failure::TryAgain => {
                    tokio::time::sleep(MIGRATION_PAUSE).await;
                    self.owner(slot, part.deadline).await?
                }
                Failure::Other(error) => {
                    if error.is_outage() {
                        self.repair(part.deadline);
                    }
                    let is_down = member.link().fault().is_some();
                    return Err(if is_down { self.unreachable(&member, &error) } else { error });
                }
            };
        }
        Err(StoreError::new(StoreErrorKind::Key, "Redis Cluster: the key's slot is still moving"))
    }

    async fn owner(
        self: &Arc<Self>,
        slot: u16,
        deadline: Duration,
    ) -> Result<Arc<Member>, StoreError> {
        let known = || self.map().owners.get(usize::from(slot))?.clone();
        if let Some(owner) = known() {
            return Ok(owner);
        }
        let learn = async {
            let _alone = self.first_refresh.lock().await;
            if self.map().owners.is_empty() {
                self.refresh(deadline).await?;
            } else if known().is_none() {
                self.repair(deadline);
            }
            Ok(())
        };
        Box::pin(in_time(deadline, learn)).await.map_err(StoreError::unsent)?;
        known().ok_or_else(|| unavailable(format_args!("slot {slot} is not served")))
    }

    /// One dead or frozen node fails its own keys at once, and leaves the breaker closed for the others.
    fn unreachable(&self, member: &Member, cause: &StoreError) -> StoreError {
        let map = self.map();
        let is_partial = map.members.values().any(|other| other.link().fault().is_none());
        let kind = if is_partial { StoreErrorKind::Key } else { StoreErrorKind::Unavailable };
        let (host, port) = &member.address;
        let error =
            StoreError::new(kind, format!("Redis Cluster: {host}:{port} is unreachable: {cause}"));
        if cause.may_have_run() { error.unanswered() } else { error }
    }

    fn redirected(&self, from: &Member, to: &str) -> Result<Arc<Member>, StoreError> {
        let address = to
            .rsplit_once(':')
            .and_then(|(host, port)| Some(from.neighbour(host, port.parse().ok()?)));
        let address = address.ok_or_else(|| unavailable("a redirect names no node"))?;
        Ok(self.member(&mut self.map_mut(), address))
    }

    fn member(&self, map: &mut Map, address: Address) -> Arc<Member> {
        let join = |address: &Address| {
            let link = Link::new(Arc::new(self.template.at(address)), self.findings.clone());
            Arc::new(Member { address: address.clone(), queue: Batcher::new(Node::new(link)) })
        };
        map.members.entry(address).or_insert_with_key(join).clone()
    }

    /// Takes the slot map from whichever node answers first.
    async fn refresh(&self, deadline: Duration) -> Result<(), StoreError> {
        let members: Vec<_> = {
            let mut map = self.map_mut();
            self.seeds.iter().for_each(|seed| drop(self.member(&mut map, seed.clone())));
            map.members.values().cloned().collect()
        };
        let (ranges, _) =
            select_ok(members.iter().map(|member| Box::pin(member.slot_ranges(deadline)))).await?;
        let mut map = self.map_mut();
        map.members.retain(|known, _| {
            self.seeds.contains(known) || ranges.iter().any(|(.., at)| at == known)
        });
        map.owners = vec![None; SLOTS];
        for (first, last, address) in ranges {
            let owner = self.member(&mut map, address);
            map.owners.get_mut(first..=last).unwrap_or_default().fill(Some(owner));
        }
        Ok(())
    }

    /// Refreshes the map in the background, again and again while a slot's owner is unreachable.
    fn repair(self: &Arc<Self>, deadline: Duration) {
        if self.is_repairing.swap(true, Relaxed) {
            return;
        }
        let repairing = Repairing(Arc::downgrade(self));
        tokio::spawn(async move {
            while let Some(cluster) = repairing.0.upgrade() {
                let is_whole =
                    cluster.refresh(deadline).await.is_ok() && cluster.reconnect(deadline).await;
                drop(cluster);
                tokio::time::sleep(REPAIR_PAUSE).await;
                if is_whole {
                    break;
                }
            }
        });
    }

    /// Tries the owners that were unreachable, and says whether all are back.
    async fn reconnect(&self, deadline: Duration) -> bool {
        let mut owners: Vec<_> = self.map().owners.iter().flatten().cloned().collect();
        owners.retain(|owner| owner.link().fault().is_some());
        owners.sort_by_key(Arc::as_ptr);
        owners.dedup_by_key(|owner| Arc::as_ptr(owner));
        join_all(owners.iter().map(|owner| owner.slot_ranges(deadline)))
            .await
            .iter()
            .all(Result::is_ok)
    }

    fn map(&self) -> RwLockReadGuard<'_, Map> {
        self.map.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn map_mut(&self) -> RwLockWriteGuard<'_, Map> {
        self.map.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Marks the end of a repair, even one that ends with its runtime.
struct Repairing(std::sync::Weak<Cluster>);

impl Drop for Repairing {
    fn drop(&mut self) {
        if let Some(cluster) = self.0.upgrade() {
            cluster.is_repairing.store(false, Relaxed);
        }
    }
}
