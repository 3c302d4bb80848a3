//! Script runs on one endpoint.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use redis::{Cmd, Value};
use tidegate_core::{Readings, StoreError};
use tidegate_lua::{Job, Run, Script, Server};
use tidegate_store::batch::{Limits, Transport};

use crate::{
    check::Layout,
    error::{Failure, unavailable},
    link::{Link, Session},
};

/// What the jobs of one run share on a sharded endpoint.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    /// A Cluster slot, or the client's digest. `None` for a job that has several clients' keys.
    pub(crate) place: Option<u128>,
    /// Whether the run follows an `ASK` redirect.
    pub(crate) is_asking: bool,
}

type Results = Vec<Result<Readings, Failure>>;

pub(crate) struct Node {
    pub(crate) link: Link,
    server: Server,
}

impl Node {
    pub(crate) fn new(link: Link) -> Self {
        Self { link, server: Server::default() }
    }

    /// Runs the jobs, and returns the result of each: `None` if it must be sent again with the time.
    async fn evaluate(
        &self,
        session: &Arc<Session>,
        jobs: Vec<&mut (Route, Job)>,
        deadline: Duration,
    ) -> Result<Vec<Option<Result<Readings, Failure>>>, StoreError> {
        let now = self.server.spare_time();
        let jobs = jobs.into_iter().map(|(route, job)| (*route, job.or_at(now)));
        let (runs, run_of_job) = group(jobs, session.layout)?;
        let mut replies = self
            .pipeline(
                session,
                |script| self.server.command(script),
                &Vec::from_iter(&runs),
                deadline,
            )
            .await?;
        let was_not_run =
            |reply: &Value| matches!(reply, Value::ServerError(e) if e.code() == "NOSCRIPT");
        if replies.iter().any(was_not_run) {
            let (places, again): (Vec<_>, Vec<_>) =
                replies.iter_mut().zip(&runs).filter(|(reply, _)| was_not_run(reply)).unzip();
            let resent = self.pipeline(session, Script::eval, &again, deadline).await;
            // The error fails the runs that have been answered too.
            let resent = resent.map_err(StoreError::unanswered)?;
            places.into_iter().zip(resent).for_each(|(place, reply)| *place = reply);
        }
        let decode = |((_, run), reply): (&(Route, Run<'_>), Value)| {
            let reply = text_of(reply)?;
            if now.is_none() && self.server.asks_for_time(&reply) {
                return Ok(Vec::new().into_iter());
            }
            Ok::<_, Failure>(run.decode(&reply).map_err(StoreError::unanswered)?.into_iter())
        };
        let mut results: Vec<_> = runs.iter().zip(replies).map(decode).collect();
        let next_result = |run: usize| match results.get_mut(run)? {
            Ok(results) => Some(results.next().map(|result| result.map_err(Failure::from))),
            Err(failure) => Some(Some(Err(failure.clone()))),
        };
        Ok(run_of_job.into_iter().map_while(next_result).collect())
    }

    /// Sends the runs as one pipeline, each after the words that `command` gives, and returns the reply to each.
    async fn pipeline(
        &self,
        session: &Arc<Session>,
        command: impl Fn(&'static Script) -> [&'static str; 2],
        runs: &[&(Route, Run<'_>)],
        deadline: Duration,
    ) -> Result<Vec<Value>, StoreError> {
        let mut commands = redis::Pipeline::with_capacity(runs.len());
        for (route, run) in runs {
            if route.is_asking {
                commands.cmd("ASKING");
            }
            let [command, script] = command(run.script(false));
            let (count, bytes) =
                (run.keys.len() + run.args.len() + 3, 72 * (run.keys.len() + run.args.len()));
            let mut eval = Cmd::with_capacity(count, bytes + script.len());
            eval.arg(command).arg(script).arg(run.keys.len()).arg(&run.keys).arg(&run.args);
            commands.add_command(eval);
        }
        let mut replies = self.link.send(session, &commands, deadline).await?.into_iter();
        Ok(runs.iter().filter_map(|(route, _)| replies.nth(route.is_asking.into())).collect())
    }
}

impl Transport for Node {
    type Job = (Route, Job);
    type Error = Failure;

    const LIMITS: Limits = Limits {
        // A pause as long as the default deadline fills this at 130,000 calls a second.
        queue: 32_768,
        batch_calls: 128,
        batch_work: Job::BATCH_WORK,
        // On loopback, one batch runs on the server while the replies to the other are handed out.
        in_flight: 2..=256,
        gap: Duration::from_micros(100),
        per_round_trip: 16,
    };

    fn work((_, job): &Self::Job) -> Duration {
        job.work()
    }

    async fn send(&self, jobs: &mut [Self::Job], deadline: Duration) -> Result<Results, Failure> {
        let session = self.link.session(jobs[0].1.key_start(), deadline).await?;
        let mut results = self.evaluate(&session, jobs.iter_mut().collect(), deadline).await?;
        if results.iter().any(Option::is_none) {
            let (places, again): (Vec<_>, Vec<_>) =
                results.iter_mut().zip(jobs).filter(|(result, _)| result.is_none()).unzip();
            let resent = self.evaluate(&session, again, deadline).await;
            let resent = resent.map_err(StoreError::unanswered)?;
            places.into_iter().zip(resent).for_each(|(place, result)| *place = result);
        }
        Ok(results.into_iter().map_while(|result| result).collect())
    }
}

type Runs<'a> = Vec<(Route, Run<'a>)>;

/// As few runs as the layout allows, and the index of each job's run.
fn group<'a>(
    jobs: impl ExactSizeIterator<Item = (Route, &'a Job)>,
    layout: Layout,
) -> Result<(Runs<'a>, Vec<usize>), StoreError> {
    let mut run_of_job = vec![0; jobs.len()];
    if layout == Layout::OneServer {
        let run = Run::new(jobs.map(|(_, job)| job).collect());
        return Ok((vec![(Route::default(), run)], run_of_job));
    }
    let mut run_of_route = HashMap::default();
    let mut groups: Vec<(Route, Vec<&Job>)> = Vec::new();
    for ((route, job), run) in jobs.zip(&mut run_of_job) {
        if route.place.is_none() {
            return Err(unavailable("Redis: the server was sharded while the call waited"));
        }
        *run = *run_of_route.entry(route).or_insert_with(|| {
            groups.push((route, Vec::new()));
            groups.len() - 1
        });
        groups[*run].1.push(job);
    }
    Ok((groups.into_iter().map(|(route, jobs)| (route, Run::new(jobs))).collect(), run_of_job))
}

/// A key may hold bytes that are not text, which must not fail the other keys of its run.
fn text_of(reply: Value) -> Result<String, Failure> {
    match reply.extract_error().map_err(Failure::of)? {
        Value::BulkString(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        _ => Err(unavailable("the script's reply is not text").unanswered().into()),
    }
}
