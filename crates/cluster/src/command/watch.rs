//! Long work on every rank, while rank 0 answers questions and sees that all are alive.
//!
//! The work runs on a thread of its own, and only the main thread calls MPI. A rank sends one call
//! to rank 0 and waits for the reply, which comes at once, so no two sends can block each other.
//! Waiting is done asleep: MPI's own would spin on a core that could be multiplying.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use mpi::traits::{Communicator, CommunicatorCollectives, Destination, MatchedReceiveVec, Source};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::session::Session;
use crate::group::{decode, encode};

/// The least and the most time between two looks for a message.
const QUICK: Duration = Duration::from_micros(100);
const SLOW: Duration = Duration::from_millis(1);

/// Open MPI's launcher waits for a lost node until TCP gives up.
const KEEPALIVE: &str = ". If mpirun now waits for that node, interrupt it twice; its setting \
    oob_tcp_keepalive_time avoids that";

static PULSE: AtomicU64 = AtomicU64::new(0);

/// Shows that this rank's work has moved on.
pub fn pulse() {
    PULSE.fetch_add(1, Ordering::Relaxed);
}

#[derive(Deserialize, Serialize)]
enum Call<Q> {
    Busy { pulse: u64 },
    Ask(Q),
    Done,
}

#[derive(Deserialize, Serialize)]
enum Reply<A> {
    Later,
    Answer(A),
    /// Every rank is done.
    Over,
}

/// The work's channel to rank 0.
pub struct Channel<Q, A>(Sender<Q>, Receiver<A>);

impl<Q, A> Channel<Q, A> {
    pub fn ask(&self, question: Q) -> A {
        pulse();
        let answer = self.0.send(question).ok().and_then(|()| self.1.recv().ok());
        answer.expect("the main thread outlasts the work")
    }
}

/// The main thread's end of the [`Channel`].
struct Work<'scope, Q, A, T> {
    questions: Receiver<Q>,
    answers: Sender<A>,
    thread: Option<ScopedJoinHandle<'scope, T>>,
    result: Option<T>,
    call: Call<Q>,
}

impl<Q, A, T> Work<'_, Q, A, T> {
    /// Waits up to `patience` for the work to ask or end. An open call is repeated after `pause`.
    fn listen(&mut self, session: &Session, patience: Duration, pause: Duration) {
        if !matches!(self.call, Call::Busy { .. }) {
            return thread::sleep(pause);
        }
        self.call = match self.questions.recv_timeout(patience) {
            Ok(question) => Call::Ask(question),
            Err(RecvTimeoutError::Timeout) => Call::Busy { pulse: PULSE.load(Ordering::Relaxed) },
            Err(RecvTimeoutError::Disconnected) => {
                match self.thread.take().map(ScopedJoinHandle::join) {
                    Some(Ok(result)) => self.result = Some(result),
                    _ => session.abort(session.group.rank, "panicked"),
                }
                Call::Done
            }
        };
    }

    fn answer(&mut self, answer: A) {
        let _ = self.answers.send(answer);
        self.call = Call::Busy { pulse: 0 };
    }
}

/// What rank 0 knows of a rank.
#[derive(Clone, Copy)]
struct Vitals {
    heard: Duration,
    moved: Duration,
    pulse: u64,
    done: bool,
    dismissed: bool,
}

impl Session<'_> {
    /// Does `work` on every rank, and returns when all have.
    pub fn watch<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.serve(|_: Channel<(), ()>| work(), |_, ()| None)
    }

    /// Like [`Session::watch`]. On rank 0, `desk` gets each rank's question, again and again until
    /// it has an answer.
    pub fn serve<Q, A, T>(
        &self,
        work: impl FnOnce(Channel<Q, A>) -> T + Send,
        mut desk: impl FnMut(usize, &Q) -> Option<A>,
    ) -> T
    where
        Q: Serialize + DeserializeOwned + Send,
        A: Serialize + DeserializeOwned + Send,
        T: Send,
    {
        let ((ask, questions), (answers, hear)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            let thread = scope.spawn(move || {
                // The channel closes only when the work has ended, even if that drops its end.
                let _open = ask.clone();
                work(Channel(ask, hear))
            });
            let call = Call::Busy { pulse: 0 };
            let mut work = Work { questions, answers, thread: Some(thread), result: None, call };
            if self.leads() {
                self.lead(&mut work, &mut desk);
            } else {
                self.follow(&mut work);
            }
            self.watchdog.expect("the other ranks");
            // Or else rank 0 might take a call of the next work for one of this.
            self.group.world.barrier();
            work.result.expect("the job is over only when this rank is done")
        })
    }

    /// How often a rank shows that it is alive.
    fn beat(&self) -> Duration {
        (self.watchdog.timeout / 8).min(Duration::from_secs(1))
    }

    fn follow<Q: Serialize, A: DeserializeOwned, T>(&self, work: &mut Work<Q, A, T>) {
        let leader = self.group.world.process_at_rank(0);
        let mut open_since = Instant::now();
        loop {
            let was_busy = matches!(work.call, Call::Busy { .. });
            work.listen(self, self.beat(), (open_since.elapsed() / 32).clamp(QUICK, self.beat()));
            if was_busy {
                open_since = Instant::now();
            }
            self.watchdog.expect("an answer from rank 0");
            leader.send(&encode(&work.call)[..]);
            let reply = loop {
                match leader.immediate_matched_probe() {
                    Some(message) => break decode(&message.matched_receive_vec().0),
                    None => thread::sleep(QUICK),
                }
            };
            match reply {
                Reply::Later => {}
                Reply::Answer(answer) => work.answer(answer),
                Reply::Over => return,
            }
        }
    }

    fn lead<Q: DeserializeOwned, A: Serialize, T>(
        &self,
        work: &mut Work<Q, A, T>,
        desk: &mut dyn FnMut(usize, &Q) -> Option<A>,
    ) {
        let (world, start) = (&self.group.world, Instant::now());
        let now = self.watchdog.now();
        let fresh = Vitals { heard: now, moved: now, pulse: 0, done: false, dismissed: false };
        let mut ranks = vec![fresh; self.group.size()];
        let mut working = ranks.len();
        let mut attend = |rank: usize, vitals: &mut Vitals, call: &Call<Q>| {
            vitals.heard = self.watchdog.now();
            if !matches!(*call, Call::Busy { pulse } if pulse == vitals.pulse) {
                vitals.moved = vitals.heard;
            }
            match call {
                Call::Busy { pulse } => vitals.pulse = *pulse,
                Call::Ask(question) => {
                    return desk(rank, question).map_or(Reply::Later, Reply::Answer);
                }
                Call::Done => {
                    working -= usize::from(!std::mem::replace(&mut vitals.done, true));
                    vitals.dismissed = working == 0;
                }
            }
            if vitals.dismissed { Reply::Over } else { Reply::Later }
        };
        while !ranks.iter().all(|vitals| vitals.dismissed) {
            self.watchdog.expect("the other ranks");
            let pause = (start.elapsed() / 8).clamp(QUICK, SLOW);
            work.listen(self, pause, QUICK.max(pause / 4));
            if let Reply::Answer(answer) = attend(0, &mut ranks[0], &work.call) {
                work.answer(answer);
            }
            // A probe that finds nothing may itself have brought a message in.
            let probe = || world.any_process().immediate_matched_probe();
            for message in std::iter::from_fn(|| probe().or_else(probe)).take(ranks.len()) {
                let (bytes, status) = message.matched_receive_vec();
                let rank = status.source_rank() as usize;
                let reply = attend(rank, &mut ranks[rank], &decode(&bytes));
                world.process_at_rank(rank as i32).send(&encode(&reply)[..]);
            }
            self.check(&ranks);
        }
    }

    /// Ends the job if a rank has died or hangs.
    fn check(&self, ranks: &[Vitals]) {
        let (now, timeout) = (self.watchdog.now(), self.watchdog.timeout);
        let is_late = |it: &Vitals| !it.dismissed && now - it.moved > timeout + self.beat();
        let Some(rank) = ranks.iter().position(is_late) else { return };
        let seconds = timeout.as_secs_f64();
        let why = if now - ranks[rank].heard > 4 * self.beat() {
            let is_remote = self.group.neighbours().all(|other| other != rank);
            let remedy = if is_remote { KEEPALIVE } else { "" };
            format!("no longer answers; it was killed or stopped, or its node is lost{remedy}")
        } else {
            format!("has made no progress for {seconds} s; if it is only slow, raise --timeout")
        };
        self.abort(rank, &why)
    }
}
