// Not a module, so that it runs before the first paint.
{
  const root = document.documentElement;
  const saved = localStorage.getItem("weighbridge-theme");
  if (saved) root.dataset.theme = saved;

  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", () => {
      const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
      root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
      if (root.dataset.theme === system) localStorage.removeItem("weighbridge-theme");
      else localStorage.setItem("weighbridge-theme", root.dataset.theme);
    });
  });
}
