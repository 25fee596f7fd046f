// Aligns each defect map with its background image, whose size only the browser knows.

for (const figure of document.querySelectorAll(".maps figure")) {
  const [image, svg] = [figure.querySelector("img"), figure.querySelector("svg")];
  image.decode().then(
    () => {
      svg.setAttribute("viewBox", `0 0 ${image.naturalWidth} ${image.naturalHeight}`);
      svg.removeAttribute("visibility");
    },
    () => (image.hidden = true),
  );
}
