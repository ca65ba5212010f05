// The server closes a tab's websocket when its session ends. This takes the last figures off the screen too.
if (!window.tailgaugeSession) {
  window.tailgaugeSession = true;

  let firstSession;
  const checkSession = async () => {
    const reply = await fetch("session").catch(() => null);
    if (reply?.status === 401) {
      const next = location.pathname.split("/").pop() + location.search;
      location.replace(`signed-out?${new URLSearchParams({ next })}`);
    } else if (reply?.ok) {
      const session = await reply.text();
      firstSession ??= session;
      if (session !== firstSession) location.reload(); // Someone has signed in anew in another tab.
    }
  };
  checkSession();
  setInterval(checkSession, 2000);
}
