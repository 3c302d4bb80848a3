//! The primary that a URL's Sentinels name.
//!
//! The `redis` crate's Sentinel client waits for a silent Sentinel before it hears the next, cannot
//! use our TLS, and does not notice a switch. This one asks every Sentinel all the time, since after
//! a planned failover the old primary takes writes for ten seconds more and then discards them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::Value;
use tidegate_core::{StoreError, StoreErrorKind};
use tidegate_store::{batch::in_time, lock};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    dial::{Connection, Dialer, Dialing, Endpoint},
    error::{cause, config, describe, unavailable},
    target::Address,
};

/// The time between two looks for a switch.
pub(crate) const WATCH_PAUSE: Duration = Duration::from_millis(200);
/// A silent Sentinel holds up no other, so this can be generous.
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

/// What a `redis+sentinel://` URL says.
pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) sentinels: Vec<Endpoint>,
    /// The credentials and TLS settings for whichever server is the primary.
    pub(crate) primary: Endpoint,
}

pub(crate) struct Sentinels {
    shared: Arc<Shared>,
    /// One for each Sentinel. They end when this is dropped.
    _watchers: JoinSet<()>,
}

struct Shared {
    group: Arc<Group>,
    /// What each Sentinel said last.
    answers: Mutex<Vec<Option<Result<View, StoreError>>>>,
    /// An error only until a Sentinel has named a primary, which stays in use if they all go away.
    primary: watch::Sender<Option<Result<Address, StoreError>>>,
    moves: AtomicU64,
}

/// One Sentinel's primary.
#[derive(Clone)]
struct View {
    address: Address,
    /// Each failover raises it, so a Sentinel that has missed one is outranked.
    epoch: u64,
}

impl Sentinels {
    pub(crate) fn watch(group: Arc<Group>) -> Self {
        let count = group.sentinels.len();
        let (answers, primary) = (Mutex::new(vec![None; count]), watch::Sender::new(None));
        let shared = Arc::new(Shared { group, answers, primary, moves: 0.into() });
        Self { _watchers: (0..count).map(|index| shared.clone().watch(index)).collect(), shared }
    }
}

impl Dialer for Sentinels {
    fn dial(&self) -> Dialing<'_> {
        Box::pin(async {
            let mut primary = self.shared.primary.subscribe();
            let named = primary.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            let address = named.ok_or_else(|| unavailable("Redis: no Sentinel is watched"))??;
            self.shared.group.primary.at(&address).dial().await
        })
    }

    fn moves(&self) -> u64 {
        self.shared.moves.load(Relaxed)
    }
}

impl Shared {
    async fn watch(self: Arc<Self>, index: usize) {
        let (sentinel, mut kept) = (&self.group.sentinels[index], None);
        loop {
            let exchange = async {
                let connection = match kept.take() {
                    Some(connection) => connection,
                    None => sentinel.dial().await?,
                };
                let view = ask(&*connection, &self.group.name).await;
                kept = view.is_ok().then_some(connection);
                view
            };
            let answer = in_time(TIME_TO_ANSWER, exchange).await;
            self.hear(index, answer.map_err(|error| explain(sentinel, error)));
            sleep(WATCH_PAUSE).await;
        }
    }

    fn hear(&self, index: usize, answer: Result<View, StoreError>) {
        let mut answers = lock(&self.answers);
        answers[index] = Some(answer);
        self.primary.send_if_modified(|primary| {
            let known = primary.clone().and_then(Result::ok);
            let is_known = |view: &View| Some(&view.address) == known.as_ref();
            let views = answers.iter().flatten().flatten();
            match views.max_by_key(|view| (view.epoch, is_known(view))) {
                Some(view) if !is_known(view) => {
                    self.moves.fetch_add(known.is_some().into(), Relaxed);
                    *primary = Some(Ok(view.address.clone()));
                }
                None if known.is_none() && answers.iter().all(Option::is_some) => {
                    // The error of a Sentinel that is up says more.
                    let errors = answers.iter().flatten().filter_map(|it| it.as_ref().err());
                    *primary = errors.min_by_key(|error| is_down(error)).cloned().map(Err);
                }
                _ => return false,
            }
            true
        });
    }
}

fn is_down(error: &StoreError) -> bool {
    matches!(error.kind(), StoreErrorKind::Unavailable | StoreErrorKind::Timeout)
}

/// `SENTINEL MASTER` has the epoch, but keeps the old address until every replica has followed.
async fn ask(sentinel: &dyn Connection, name: &str) -> Result<View, StoreError> {
    let mut commands = redis::pipe();
    for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
        commands.cmd("SENTINEL").arg(question).arg(name);
    }
    let replies = sentinel.send(&commands).await.map_err(describe)?;
    let replies = Value::Array(replies).extract_error().map_err(|error| match error.code() {
        Some("ERR") => config(format!(
            "it names no primary {name:?}; check the name, and that the port is a Sentinel's"
        )),
        _ => describe(error),
    })?;
    let read = |(state, address): (HashMap<String, String>, Address)| {
        Some(View { address, epoch: state.get("config-epoch")?.parse().ok()? })
    };
    let view = redis::from_redis_value(replies).ok().and_then(read);
    view.ok_or_else(|| unavailable("its reply is not a Sentinel's"))
}

/// Names the Sentinel, so that its failure is not taken for the primary's.
fn explain(sentinel: &Endpoint, error: StoreError) -> StoreError {
    let detail = match (error.kind(), cause(&error)) {
        (StoreErrorKind::Denied, Some(cause)) => format!(
            "{cause}; give the ?sentinel_password= and any &sentinel_username= of a user who may \
             run SENTINEL MASTER and SENTINEL GET-MASTER-ADDR-BY-NAME"
        ),
        _ => error.to_string(),
    };
    StoreError::new(error.kind(), format!("the Sentinel at {}: {detail}", sentinel.info.addr()))
}
