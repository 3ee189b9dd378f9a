showHeader();
showNews();
showCompatibility();
showGrid();
showCauses();
showOutputs();
setUpFilters();
showTests();
showTimeline();

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});
