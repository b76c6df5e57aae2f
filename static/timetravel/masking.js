// A poll puts the masks back too, but not while the server is out of reach.
const revealSeconds = document.getElementById("revealed")?.dataset.seconds;
if (revealSeconds) {
  const end = Date.now() + (Number(revealSeconds) + 5) * 1000;
  const watch = setInterval(() => {
    if (Date.now() < end) return;
    clearInterval(watch);
    if (document.getElementById("revealed")) location.reload();
  }, 1000);
}
